# Grade-school maths on Qwen3.5-4B in 4 bits, sized for a 16 GB T4. It needs the `math` and `bitsandbytes` extras.
# NOT YET RUN on a GPU: its sizes rest on `steadyrl check --card T4`. qlora-qwen3.5.ipynb walks through it.
model:
  name: Qwen/Qwen3.5-4B
  dtype: auto  # float16 on a T4, and bfloat16 on newer cards
  quantization: nf4
  lora: {rank: 16, alpha: 32}
  export: adapter  # merging needs 9 GB of the host's memory in 16 bits
data:
  train: openai/gsm8k@train
  eval: openai/gsm8k@test
  subset: main
  prompt_column: question
  template: '{{ content }} Think step by step, and put the final answer in \boxed{}.'
  chat_template_args: {enable_thinking: false}
  max_prompt_tokens: 512
rewards: [math]
algorithm: {preset: dr-grpo}
batch: {prompts_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 1024, temperature: 1.0}
optimizer: {name: adamw-8bit, lr: 2.0e-5, warmup_share: 0.1}
memory: {offload_activations: true}
eval: {every: 25, max_tasks: 100}
run: {steps: 100, save_every: 5}
