T = 4: {model.steps: 4}
T = 1: {model.steps: 1}
T = 2: {model.steps: 2}
T = 8: {model.steps: 8}
