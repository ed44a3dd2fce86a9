model: meta-llama/Meta-Llama-3-8B-Instruct
data: data/halueval/general_data.json
out: runs/paper/general-llama-3-8b
labels: judge
config: ../paper.yaml
