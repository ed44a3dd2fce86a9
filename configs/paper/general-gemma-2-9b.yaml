model: google/gemma-2-9b-it
data: data/halueval/general_data.json
out: runs/paper/general-gemma-2-9b
labels: judge
config: ../paper.yaml
