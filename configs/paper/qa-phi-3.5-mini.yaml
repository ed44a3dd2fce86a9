model: microsoft/Phi-3.5-mini-instruct
data: data/halueval/qa_data.json
out: runs/paper/qa-phi-3.5-mini
labels: judge
config: ../paper.yaml
