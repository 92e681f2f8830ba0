# The paper's CIFAR-10 protocol, as far as timm's train.py can express it. docs/timm.md lists the differences.
device_modules: [timm_hdarts]
model: hdarts_cifar
num_classes: 10
img_size: 32
crop_pct: 1.0
val_split: ""  # CIFAR-10 has only test images besides, and train.py would choose model_best on them

epochs: 600
batch_size: 96
opt: momentum  # sgd would be Nesterov
opt_kwargs: {filter_bias_and_bn: false}
momentum: 0.9
weight_decay: 3.0e-4
clip_grad: 5.0
lr: 0.025
sched: cosine
min_lr: 0.0
warmup_epochs: 0

smoothing: 0.0
drop_path: 0.1  # the mean of the paper's ramp from 0 to 0.2
scale: [0.75, 1.0]  # in place of padding and cropping
ratio: [1.0, 1.0]
train_interpolation: bilinear
hflip: 0.5
color_jitter: 0.0
reprob: 1.0  # in place of cutout
remode: const
