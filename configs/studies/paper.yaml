# The ablation of the paper, which does not define its rows. These are our interpretation.
BIAC-Net: {}
ViT alone:
  <<: &plain
    model.global_stream: false
    model.local_stream: false
    model.communication: false
    model.gate: false
  augment.enabled: false
  train.balance: 0
  train.class_weight_power: 0
  train.sampler_power: null
ViT with augmentation: *plain
Streams: {model.communication: false, model.gate: false}
Streams with communication: {model.gate: false}
Streams with gate: {model.communication: false}
