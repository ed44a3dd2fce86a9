model: meta-llama/Meta-Llama-3-8B-Instruct
data: data/halueval/qa_data.json
out: runs/paper/qa-llama-3-8b
labels: judge
config: ../paper.yaml
