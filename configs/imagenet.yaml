# P-DARTS's ImageNet protocol at batch 256, as far as timm's train.py can express it. docs/timm.md lists the
# differences. batch_size is for each process; at 1024 in all, use lr 0.5 and warmup_epochs 5.
device_modules: [timm_hdarts]
model: hdarts_imagenet
num_classes: 1000
img_size: 224
crop_pct: 0.875
val_split: ""  # ImageNet's val images serve as its test set, and train.py would choose model_best on them

epochs: 250
batch_size: 256
opt: momentum  # sgd would be Nesterov
opt_kwargs: {filter_bias_and_bn: false}
momentum: 0.9
weight_decay: 3.0e-5
clip_grad: 5.0
lr: 0.1
sched: poly
decay_rate: 1.0  # the polynomial's power, so the decay is linear
min_lr: 0.0
warmup_epochs: 0

smoothing: 0.1
scale: [0.08, 1.0]
train_interpolation: bilinear
hflip: 0.5
color_jitter: 0.4  # train.py has no hue jitter
