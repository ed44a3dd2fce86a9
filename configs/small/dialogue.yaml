# Own answers to this task need a judge, so these are the data set's answers and labels.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/halueval/dialogue_data.json
out: runs/small/dialogue
rows: 200
labels: supplied
