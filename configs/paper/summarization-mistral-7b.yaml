model: mistralai/Mistral-7B-Instruct-v0.2
data: data/halueval/summarization_data.json
out: runs/paper/summarization-mistral-7b
labels: judge
config: ../paper.yaml
