model: Qwen/Qwen2.5-7B-Instruct
data: data/halueval/dialogue_data.json
out: runs/paper/dialogue-qwen2.5-7b
labels: judge
config: ../paper.yaml
