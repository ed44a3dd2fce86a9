model: Qwen/Qwen2.5-7B-Instruct
data: data/halueval/qa_data.json
out: runs/paper/qa-qwen2.5-7b
labels: judge
config: ../paper.yaml
