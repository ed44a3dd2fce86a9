model: mistralai/Mistral-7B-Instruct-v0.2
data: data/halueval/general_data.json
out: runs/paper/general-mistral-7b
labels: judge
config: ../paper.yaml
