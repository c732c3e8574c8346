# Competition maths with DAPO on a 7B model, sized for 8 GPUs of 80 GB. It needs the `math` extra.
# NOT YET RUN: its sizes rest on `steadyrl check`'s memory estimate alone. To sample through vLLM, see docs/vllm.md.
model: {name: Qwen/Qwen2.5-7B-Instruct, dtype: bfloat16}
data:
  train: open-r1/DAPO-Math-17k-Processed@train
  subset: en
  answer_column: solution
  template: '{{ content }} Think step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
  overlong: drop
rewards: [math]
algorithm: {preset: dapo}
batch: {prompts_per_step: 128, group_size: 16, updates_per_step: 4}
sampling: {max_new_tokens: 4096, temperature: 1.0}
optimizer: {lr: 1.0e-6, warmup_steps: 10}
memory: {shard: true, gradient_checkpointing: true}
run: {devices: 8, steps: 300, save_every: 20}
