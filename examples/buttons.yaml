# Teaches SmolVLM to read a drawn screen and press the button of a given colour. It runs on two CPU cores.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32
  vision: {max_pixels: 147456}  # 384 x 384, which is 36 tokens
data: {train: buttons/tasks, eval: buttons/held_out.csv}
env: {name: buttons/env.py:Buttons, max_turns: 1, workers: 24}
batch: {prompts_per_step: 3, group_size: 8}
sampling: {max_new_tokens: 3}
optimizer: {lr: 2.0e-6, schedule: linear, final_lr_share: 0.2}
run: {steps: 60, seed: 0, save_every: 0}
