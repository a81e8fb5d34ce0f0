"""The wide suite: seeded networks for generation, restoration, medical images and audio.

Each imports its library when it is built, so that the others need not be installed.
"""

from collections.abc import Callable

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


class Called(nn.Module):
    """A library's model, reduced to one tensor in and one out."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


class Residual(nn.Sequential):
    def __init__(self, *layers: nn.Module, scale: float = 1) -> None:
        super().__init__(*layers)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + (y if self.scale == 1 else y * self.scale)


class DenseBlock(nn.Module):
    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.growing = nn.ModuleList(_conv3(width + i * growth, growth) for i in range(4))
        self.last = _conv3(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.growing:
            parts.append(functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return self.last(torch.cat(parts, 1))


def _conv3(channels: int, filters: int) -> nn.Module:
    return nn.Conv2d(channels, filters, 3, padding=1)


def _reflected(channels: int, filters: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(channels, filters, kernel, stride)]


def _normed(channels: int, filters: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [*_reflected(channels, filters, kernel, stride), nn.InstanceNorm2d(filters, affine=True)]


def _translator(width: int, kernel: int, blocks: int) -> list[nn.Module]:
    """The encoder and the residual blocks that style transfer and CycleGAN share."""
    wide = 4 * width
    return [
        *(*_normed(3, width, kernel), nn.ReLU()),
        *(*_normed(width, 2 * width, 3, 2), nn.ReLU()),
        *(*_normed(2 * width, wide, 3, 2), nn.ReLU()),
        *(
            Residual(*_normed(wide, wide, 3), nn.ReLU(), *_normed(wide, wide, 3))
            for _ in range(blocks)
        ),
    ]


def style() -> nn.Module:
    layers = _translator(32, 9, 5)
    for width in (64, 32):
        layers += [nn.Upsample(scale_factor=2), *_normed(2 * width, width, 3), nn.ReLU()]
    return nn.Sequential(*layers, *_reflected(32, 3, 9))


def cyclegan() -> nn.Module:
    layers = _translator(64, 7, 9)
    for width in (128, 64):
        enlarge = nn.ConvTranspose2d(2 * width, width, 3, 2, 1, output_padding=1)
        layers += [enlarge, nn.InstanceNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, *_reflected(64, 3, 7), nn.Tanh())


def esrgan() -> nn.Module:
    def group() -> nn.Module:
        return Residual(*(Residual(DenseBlock(), scale=0.2) for _ in range(3)), scale=0.2)

    layers = [_conv3(3, 64), Residual(*(group() for _ in range(23)), _conv3(64, 64))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), _conv3(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, _conv3(64, 64), nn.LeakyReLU(0.2), _conv3(64, 3))


def edsr() -> nn.Module:
    blocks = (Residual(_conv3(64, 64), nn.ReLU(), _conv3(64, 64)) for _ in range(16))
    layers = [_conv3(3, 64), Residual(*blocks, _conv3(64, 64))]
    for _ in range(2):
        layers += [_conv3(64, 256), nn.PixelShuffle(2)]
    return nn.Sequential(*layers, _conv3(64, 3))


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return nn.Sequential(model.post_quant_conv, model.decoder)


def ddpm_unet() -> nn.Module:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        down_block_types=("DownBlock2D",) * 4,
        up_block_types=("UpBlock2D",) * 4,
        block_out_channels=(128, 256, 256, 512),
        attention_head_dim=64,
        resnet_time_scale_shift="scale_shift",
    )
    # The time step comes from the input, so that nothing can fold it.
    return Called(model, lambda model, x: model(x, 100 * x[:, 0, 0, 0].abs()).sample)


def nnunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 4, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4)


def segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(3, init_filters=32, in_channels=4, out_channels=3)


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    sizes = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
    return SpeechT5HifiGan(SpeechT5HifiGanConfig(**sizes, initializer_range=0.02))


def dac_decoder() -> nn.Module:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig()).decoder


def segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))
    return Called(model, lambda model, x: model(x).logits)


def deeplabv3_resnet50() -> nn.Module:
    model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)
    return Called(model, lambda model, x: model(x)["out"])


def mobilevit_s() -> nn.Module:
    return timm.create_model("mobilevit_s")


def vit_base() -> nn.Module:
    return timm.create_model("vit_base_patch16_224")


def pvt_v2_b1() -> nn.Module:
    return timm.create_model("pvt_v2_b1")


# Each network with the shape of its input.
_SUITE = {
    vae_decoder: (1, 4, 64, 64),
    nnunet: (1, 4, 96, 96, 96),
    style: (1, 3, 512, 512),
    esrgan: (1, 3, 128, 128),
    hifigan: (1, 400, 80),
    deeplabv3_resnet50: (4, 3, 512, 512),
    mobilevit_s: (16, 3, 256, 256),
    segformer: (4, 3, 512, 512),
}
_OTHERS = {
    ddpm_unet: (4, 3, 128, 128),
    segresnet: (1, 4, 96, 96, 96),
    cyclegan: (4, 3, 256, 256),
    edsr: (1, 3, 256, 256),
    dac_decoder: (1, 1024, 256),
    vit_base: (16, 3, 224, 224),
    pvt_v2_b1: (16, 3, 224, 224),
}

WIDE_SUITE = tuple(network.__name__ for network in _SUITE)
WIDE_OTHERS = tuple(network.__name__ for network in _OTHERS)
BUILDERS = {network.__name__: network for network in _SUITE | _OTHERS}
SHAPES = {network.__name__: shape for network, shape in (_SUITE | _OTHERS).items()}
