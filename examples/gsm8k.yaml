# Grade-school maths with DAPO on a 1.5B model, sized for one 80 GB GPU. It needs the `math` extra.
# It has not been run at this size. docs/recipe.md shows how to try it on a CPU with the rows in gsm8k-sample.jsonl.
model: {name: Qwen/Qwen2.5-1.5B-Instruct, dtype: bfloat16}
data:
  train: openai/gsm8k@train
  eval: openai/gsm8k@test
  subset: main
  prompt_column: question
  template: '{{ content }} Think step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 512
rewards: [math]
algorithm: {preset: dapo}
batch: {prompts_per_step: 32, group_size: 8, updates_per_step: 2}
sampling: {max_new_tokens: 640, temperature: 1.0}
optimizer: {lr: 1.0e-6, warmup_steps: 10}
eval: {every: 25}
run: {steps: 200, save_every: 25}
