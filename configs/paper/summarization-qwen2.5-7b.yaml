model: Qwen/Qwen2.5-7B-Instruct
data: data/halueval/summarization_data.json
out: runs/paper/summarization-qwen2.5-7b
labels: judge
config: ../paper.yaml
