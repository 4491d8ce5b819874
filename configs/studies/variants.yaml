paper: {model.variant: paper}
released: {model.variant: released}
