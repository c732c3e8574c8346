# Geometry problems from diagrams on a 7B vision model, sized for 8 GPUs of 80 GB. It needs the `math` extra.
# NOT YET RUN: its sizes rest on `steadyrl check`'s memory estimate alone.
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  dtype: bfloat16
  vision: {max_pixels: 802816}  # 1,024 tokens
data:
  train: hiyouga/geometry3k@train
  eval: hiyouga/geometry3k@test
  prompt_column: problem
  template: '{{ content }} Think step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 2048
rewards: [math]
algorithm: {preset: grpo, clip_low: 0.2, clip_high: 0.28, kl_coef: 0.01}
batch: {prompts_per_step: 128, group_size: 8, updates_per_step: 2}
sampling: {max_new_tokens: 2048, temperature: 1.0}
optimizer: {lr: 1.0e-6}
memory: {shard: true, gradient_checkpointing: true}
eval: {every: 10}
run: {devices: 8, epochs: 10, save_every: 20}
