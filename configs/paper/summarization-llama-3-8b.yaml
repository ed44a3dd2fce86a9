model: meta-llama/Meta-Llama-3-8B-Instruct
data: data/halueval/summarization_data.json
out: runs/paper/summarization-llama-3-8b
labels: judge
config: ../paper.yaml
