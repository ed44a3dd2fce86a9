model: microsoft/Phi-3.5-mini-instruct
data: data/halueval/summarization_data.json
out: runs/paper/summarization-phi-3.5-mini
labels: judge
config: ../paper.yaml
