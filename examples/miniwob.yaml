# SmolVLM clicking in a real browser. It needs `pip install ".[miniwob,constraints]"`, Chromium and chromedriver.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32
  vision: {max_pixels: 147456}
data: {train: miniwob}
env:
  name: miniwob
  workers: 8
  # A model this small copies the coordinates of the usual example, so its clicks would never differ.
  wording: {system: "", guidance: "Click on it. x and y are fractions of the screen, from its top left corner."}
batch: {prompts_per_step: 2, group_size: 8}
sampling:
  max_new_tokens: 24
  # Unconstrained, a model this small writes no valid action. `constraint: actions` would allow all six.
  constraint: {regex: ' CLICK\(x=0\.[0-9]{2}, y=0\.[0-9]{2}\)'}
optimizer: {lr: 2.0e-6}
run: {steps: 10, seed: 0, save_every: 0}
