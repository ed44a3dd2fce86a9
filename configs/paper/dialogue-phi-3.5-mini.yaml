model: microsoft/Phi-3.5-mini-instruct
data: data/halueval/dialogue_data.json
out: runs/paper/dialogue-phi-3.5-mini
labels: judge
config: ../paper.yaml
