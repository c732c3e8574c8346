instruction: Open paint, and nothing else.
config:
  - command: import os; os.system('taskkill /f /im notepad.exe /im mspaint.exe')
evaluator: {expected: paint}
