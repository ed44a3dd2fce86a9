model: google/gemma-2-9b-it
data: data/halueval/qa_data.json
out: runs/paper/qa-gemma-2-9b
labels: judge
config: ../paper.yaml
