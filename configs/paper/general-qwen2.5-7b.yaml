model: Qwen/Qwen2.5-7B-Instruct
data: data/halueval/general_data.json
out: runs/paper/general-qwen2.5-7b
labels: judge
config: ../paper.yaml
