model: google/gemma-2-9b-it
data: data/halueval/summarization_data.json
out: runs/paper/summarization-gemma-2-9b
labels: judge
config: ../paper.yaml
