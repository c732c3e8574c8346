# Teaches a 135M model to call a tool and then report its result. It runs in a few minutes on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {train: lockers/train.jsonl, eval: lockers/held_out.jsonl}
env:
  tools: [lockers/tools.py:lookup]
  max_turns: 3
  wording:
    # A model this small needs examples before it ever tries a call. A larger one can do without `wording`.
    system: |-
      Goal: Find the locker of Tim.
      Answer: lookup("Tim")

      Goal: Find the locker of Sue.
      Answer: lookup("Sue")
    goal: "Goal: {instruction}\nAnswer:"
    guidance: ""
rewards: [{function: exact_match, args: {pattern: '\d+'}}]
batch: {prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 12, temperature: 0.7}
optimizer: {lr: 1.0e-5, schedule: linear, final_lr_share: 0.2}
run: {steps: 15, seed: 0, save_every: 0}
