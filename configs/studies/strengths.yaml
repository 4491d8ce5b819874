# Row names determine the run directories, so renaming a row restarts it.
α and β learnt: {}
α = β = 0: {model.alpha: 0, model.beta: 0}
α = β = 1: {model.alpha: 1, model.beta: 1}
