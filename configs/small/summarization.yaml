# Own answers to this task need a judge, so these are the data set's answers and labels.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/halueval/summarization_data.json
out: runs/small/summarization
rows: 60
labels: supplied
