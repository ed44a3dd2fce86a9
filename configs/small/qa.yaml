# The model's own answers, labelled by their gold ones.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/halueval/qa_data.json
out: runs/small/qa
rows: 200
labels: gold
match: plain
max_new_tokens: 32
