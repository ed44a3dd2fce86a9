model: mistralai/Mistral-7B-Instruct-v0.2
data: data/halueval/qa_data.json
out: runs/paper/qa-mistral-7b
labels: judge
config: ../paper.yaml
