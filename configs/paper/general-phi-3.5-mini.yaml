model: microsoft/Phi-3.5-mini-instruct
data: data/halueval/general_data.json
out: runs/paper/general-phi-3.5-mini
labels: judge
config: ../paper.yaml
