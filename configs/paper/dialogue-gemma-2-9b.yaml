model: google/gemma-2-9b-it
data: data/halueval/dialogue_data.json
out: runs/paper/dialogue-gemma-2-9b
labels: judge
config: ../paper.yaml
