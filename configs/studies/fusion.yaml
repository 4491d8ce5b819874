Gate: {}
Concatenation: {model.gate: false, model.merge: concatenate}
Sum: {model.gate: false, model.merge: sum}
