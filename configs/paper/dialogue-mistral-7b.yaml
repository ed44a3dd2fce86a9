model: mistralai/Mistral-7B-Instruct-v0.2
data: data/halueval/dialogue_data.json
out: runs/paper/dialogue-mistral-7b
labels: judge
config: ../paper.yaml
