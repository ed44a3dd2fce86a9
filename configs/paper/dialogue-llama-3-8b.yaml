model: meta-llama/Meta-Llama-3-8B-Instruct
data: data/halueval/dialogue_data.json
out: runs/paper/dialogue-llama-3-8b
labels: judge
config: ../paper.yaml
