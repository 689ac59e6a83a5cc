# Fine-tuning a pretrained model on your own classes: python train.py --config finetune data.root=DIR
# The source is ours: a starting point with no published accuracy, so sweep its LR on your data.
# Image size, crop and normalisation are unset, so they are those of whichever model you name.
# The LR suits the default ResNet. For a ViT, try optim.lr=1e-4 optim.layer_decay=0.75 model.drop_path=0.1.
model:
  name: resnet18.a1_in1k
  pretrained: true
data:
  val_fraction: 0.1  # only where the data has no validation split
  max_side: 512
  cache_decoded_gb: 8
augment:
  crop_scale: [0.35, 1.0]
  label_smoothing: 0.1
train:
  global_batch: 32
  epochs: 10
optim:
  name: adamw
  lr: 1e-3
  lr_reference_batch: 32
  lr_scaling: sqrt
  weight_decay: 0.05
  clip_norm: 1.0
schedule:
  name: cosine
  warmup_epochs: 1
  warmup_prefix: true
