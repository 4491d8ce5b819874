# With progressive resizing, 4 epochs cost less than 3 epochs without it.
Paper's augmentation, 3 epochs:
  train.epochs: 3
  train.class_weight_power: 0.5
  train.small_steps: 0
  train.new_layers: random
  augment.rotation: 20
  augment.brightness: 0.2
  augment.contrast: 0.2
  augment.saturation: 0.2
  augment.hue: 0.05
  augment.erase: 0.25
  augment.mixup: 0.4
Default, 4 epochs: {train.epochs: 4}
Default, 2 epochs: {train.epochs: 2}
