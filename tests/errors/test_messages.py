"""Bad input gets an error that names the op, the shapes and the cause, and changes nothing."""

import briki
import briki.nn.functional as F
from briki import nn
from tests.support import tap
from tests.support.device import labels, ones

# What the message must hold, for each call.
MESSAGES = {
    "F.conv2d(ones(1, 3, 8, 8), ones(64, 4, 3, 3))": ["conv", "3 channels", "[64, 4, 3, 3]", "groups"],
    "F.conv2d(ones(8, 9, 9, 3), ones(6, 3, 7, 7))": ["conv", "[8, 9, 9, 3]", "axis"],
    "F.conv2d(ones(1, 1, 2, 2), ones(1, 1, 3, 3))": ["conv", "[1, 1, 2, 2]", "3"],
    "F.conv2d(ones(5, 5), ones(1, 1, 3, 3))": ["conv", "[5, 5]"],
    "F.conv2d(ones(1, 1, 5), ones(1, 1, 3))": ["conv", "[1, 1, 3]"],
    "F.conv1d(ones(1, 4, 5), ones(3, 2, 1), groups=2)": ["conv", "[3, 2, 1]", "groups"],
    "F.conv1d(ones(1, 1, 5), ones(2, 1, 1), ones(3))": ["conv", "bias", "[3]"],
    "F.conv1d(ones(1, 1, 5), ones(1, 1, 1), stride=0)": ["conv", "stride", "0"],
    "F.conv1d(ones(1, 1, 5), ones(1, 1, 1), padding=-1)": ["conv", "padding", "-1"],
    "F.conv1d(ones(1, 1, 5), ones(1, 1, 1), padding=2**62)": ["conv"],
    "F.conv1d(ones(1, 1, 5), ones(1, 1, 3), dilation=2**62)": ["conv"],
    "F.conv1d(ones(1, 1, 5), ones(1, 1, 2), stride=2, padding='same')": ["conv", "same", "stride"],
    "F.conv2d(ones(1, 1, 5, 5), ones(1, 1, 1, 1), stride=(1, 1, 1))": ["conv", "stride"],
    "F.conv1d(ones(1, 1, 5).double(), ones(1, 1, 1))": ["conv", "64", "32"],
    "F.conv1d(ones(1, 1, 5).long(), ones(1, 1, 1).long())": ["conv", "64"],
    "F.conv_transpose1d(ones(1, 1, 5), ones(1, 1, 2), output_padding=1)": ["conv", "output_padding"],
    "F.max_pool2d(ones(1, 1, 2, 2), 3)": ["pool", "[1, 1, 2, 2]"],
    "F.avg_pool1d(ones(1, 1, 4), 0)": ["pool", "0"],
    "F.max_unpool1d(ones(1, 1, 2), labels([[[0, 9]]]), 2)": ["9"],
    "F.batch_norm(ones(2, 3), ones(4), ones(4))": ["batch_norm", "3", "[4]"],
    "F.group_norm(ones(2, 5, 3), 2)": ["group_norm", "5", "2"],
    "F.layer_norm(ones(2, 5), (4,))": ["layer_norm", "[2, 5]", "4"],
    "F.linear(ones(2, 5), ones(3, 4))": ["linear", "[2, 5]", "[3, 4]"],
    "ones(2, 5) @ ones(4, 3)": ["matmul", "[2, 5]", "[4, 3]"],
    "ones(2, 3) + ones(4)": ["add", "[2, 3]", "[4]"],
    "ones(3).add_(ones(2, 3))": ["add", "[3]", "[2, 3]"],
    "labels([1]).mul_(0.5)": ["mul", "64", "32"],
    "labels([1]).byte().fill_(300)": ["fill", "300", "u8"],
    "labels([1]).byte().clamp(0, 300)": ["clamp", "300", "u8"],
    "labels([1]).int().clamp(max=2**31)": ["clamp", "range", "i32"],
    "labels([1]).masked_fill(labels([1]) > 0, float('-inf'))": ["masked_fill", "-inf", "i64"],
    "ones(2, 3).sum(2)": ["sum", "2"],
    "ones(2, 3).sum((1, -1))": ["sum", "1"],
    "ones(0, 3).max(0)": ["max", "[0, 3]"],
    "labels([1]).mean()": ["mean", "64"],
    "ones(3).topk(4)": ["top", "4", "3"],
    "ones(2, 3).view(4, 2)": ["[2, 3]", "[4, 2]"],
    "ones(2, 3).view(-1, -1)": ["-1"],
    "ones(2, 3).t().view(6)": ["view", "reshape"],
    "ones(2, 3).permute(0, 0)": ["permute", "[0, 0]"],
    "ones(2, 3).expand(4, 3)": ["expand", "[2, 3]", "[4, 3]"],
    "ones(2, 3)[2]": ["2"],
    "ones(2, 3)[0, 0, 0]": ["too many", "[2, 3]"],
    "ones(2, 3)[labels([5])]": ["5"],
    "ones(2, 3).gather(1, labels([[3]]))": ["3"],
    "F.embedding(labels([-1]), ones(4, 2))": ["-1"],
    "briki.cat([ones(2, 3), ones(2, 4)])": ["cat", "[2, 3]", "[2, 4]"],
    "briki.stack([ones(2), ones(3)])": ["stack", "[2]", "[3]"],
    "F.pixel_shuffle(ones(1, 3, 2, 2), 2)": ["pixel_shuffle", "3", "2"],
    "F.pad(ones(1, 1, 3), (3, 0), 'reflect')": ["pad", "3"],
    "F.pad(ones(1, 1, 3), (1, 1), 'mirror')": ["pad", "mirror"],
    "F.interpolate(ones(1, 1, 3), size=0)": ["0"],
    "F.cross_entropy(ones(2, 3), labels([0, 1, 2]))": ["cross_entropy", "[2, 3]", "[3]"],
    "F.mse_loss(ones(2), ones(2), reduction='total')": ["mse_loss", "total"],
    "F.dropout(ones(2), 1.5)": ["dropout", "1.5"],
    "nn.Conv2d(3, 4, 3, groups=2)": ["groups", "3"],
    "ones(2, -3)": ["-3"],
    "ones(*[1] * 9)": ["9"],
    "briki.Tensor(2, 0.5)": ["sizes", "0.5"],
    "ones(2).item()": ["2"],
    "bool(ones(2))": ["2"],
    "ones(2).to('tpu')": ["tpu"],
}


@tap.each(list(MESSAGES))
def test_message(call):
    names = {"briki": briki, "F": F, "nn": nn, "ones": ones, "labels": labels}
    with tap.raises(briki.Error, *MESSAGES[call]):
        result = eval(call, names)
        if isinstance(result, briki.Tensor):
            result.tolist()  # a GPU reports a bad index when it is next waited for
    tap.equal(ones(2) + 1, [2, 2], "the next call")


def test_tensors_never_change_device_silently():
    other = "cpu" if tap.DEVICE != "cpu" else "reference"
    with tap.raises(briki.Error, "add", tap.DEVICE, other):
        ones(2) + briki.ones(2, device=other)


def test_running_out_of_memory():
    with tap.raises(briki.Error, "memory"):
        ones(2**25, 2**25)
    tap.equal(ones(2) + 1, [2, 2])


def test_a_failed_assignment_changes_nothing():
    x = ones(2, 3)
    with tap.raises(briki.Error, "[2]", "[3]"):
        x[0] = ones(2) * 5
    tap.equal(x, [[1] * 3] * 2)


def test_no_argument_is_ignored():
    with tap.raises((TypeError, briki.Unsupported), "colour"):
        F.relu(ones(2), colour="red")


def test_the_kinds_of_error():
    assert issubclass(briki.Error, RuntimeError)
    assert issubclass(briki.Unsupported, briki.Error) and issubclass(briki.Unsupported, NotImplementedError)


if __name__ == "__main__":
    tap.main()
