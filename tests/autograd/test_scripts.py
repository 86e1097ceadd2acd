"""Autograd as real scripts use it. Each script must yield what it yields under PyTorch."""

from tests.support import tap
from tests.support.scripts import like_pytorch


def critic(bk):
    nn = bk.nn
    layers = [nn.Conv2d(2, 5, 3, padding=1), nn.BatchNorm2d(5), nn.LeakyReLU(0.2, inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(5, 3, 2), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(3, 1)]
    return bk.seeded(nn.Sequential(*layers))


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


@like_pytorch
def test_accumulation_over_batches(bk):
    model = critic(bk)
    for _ in range(3):
        model(bk.data(4, 2, 6, 6)).square().mean().backward()
        yield from grads(model)
    model.zero_grad()
    yield from grads(model)


@like_pytorch
def test_gradients_never_alias_each_other_or_the_seed(bk):
    a, b, seed = bk.variable(3), bk.variable(3), bk.data(3)
    (a + b).backward(seed)
    (a * 2).backward(seed)
    b.grad.mul_(5)
    yield from (a.grad, b.grad, seed)


@like_pytorch
def test_a_gradient_from_a_sum_can_be_written(bk):
    x = bk.variable(2, 3)
    x.sum().backward()
    x.grad[0, 1] = 5
    yield x.grad.view(-1)


@like_pytorch
def test_a_weight_gradient_can_be_viewed_flat(bk):
    model = critic(bk)
    model(bk.data(4, 2, 6, 6)).sum().backward()
    yield bk.cat([grad.view(-1) for grad in grads(model)])
    yield bk.cat([parameter.data.view(-1) for parameter in model.parameters()])


@like_pytorch
def test_shared_weights_and_diamonds(bk):
    x, w = bk.variable(2, 4), bk.variable(4, 4)
    hidden = (x @ w).tanh()
    ((hidden @ w.t()) * hidden + hidden.exp() + x).sum().backward()
    yield from (x.grad, w.grad)


@like_pytorch
def test_detach_and_data(bk):
    x = bk.variable(4)
    y = x * x.detach() + x.data.exp() * x
    y.sum().backward()
    x.data.add_(x.grad, alpha=-0.1)
    x.detach().mul_(2)
    yield from (x, x.grad, x.is_leaf, y.is_leaf, y.detach().requires_grad, x.data.requires_grad, x.grad_fn is None)
    x.data = bk.data(4)
    (x * x).sum().backward()
    yield from (x, x.grad)


@like_pytorch
def test_freezing(bk):
    model = critic(bk)
    model[0].requires_grad_(False)
    model[4].weight.requires_grad = False
    model(bk.data(4, 2, 6, 6)).sum().backward()
    yield from grads(model)
    yield model.requires_grad_(False)(bk.data(4, 2, 6, 6)).requires_grad


@like_pytorch
def test_modes(bk):
    x = bk.variable(3)
    with bk.no_grad():
        yield from ((x * 2).requires_grad, bk.is_grad_enabled())
        with bk.enable_grad():
            yield (x * 2).requires_grad
        x -= 1
    yield from (x, x.requires_grad, x.is_leaf, bk.no_grad()(lambda: x * 2)().requires_grad)
    with bk.set_grad_enabled(False):
        yield (x * 2).requires_grad
    yield from ((x > 0).requires_grad, x.argmax().requires_grad, x.long().requires_grad)


@like_pytorch
def test_a_residual_block_in_place(bk):
    x, w = bk.variable(2, 3, 4, 4), bk.variable(3, 3, 3, 3)
    y = bk.F.batch_norm(bk.F.conv2d(x, w, padding=1), None, None, training=True)
    y += x
    bk.F.relu(y, inplace=True)
    z = bk.F.conv2d(y, w)
    z *= 0.2
    z.square().sum().backward()
    yield from (z, x.grad, w.grad)


@like_pytorch
def test_filling_a_buffer_by_slices(bk):
    x, out = bk.variable(3, 4), bk.data(3, 4)
    for row in range(3):
        out[row] = x[row] * (row + 1)
    out[:, 1:3] += x[:, :2].sin()
    out[0].zero_()
    yield out.requires_grad
    (out * bk.data(3, 4)).sum().backward()
    yield from (out, x.grad)


@like_pytorch
def test_a_view_taken_before_its_base_had_history(bk):
    x, base = bk.variable(4), bk.data(4)
    early = base[1:3]
    base += x * x
    early.sum().backward()
    yield x.grad


@like_pytorch
def test_retain_graph_and_retain_grad(bk):
    x = bk.variable(5)
    hidden = x.sigmoid()
    hidden.retain_grad()
    hidden.sum().backward(retain_graph=True)
    hidden.square().sum().backward()
    yield from (x.grad, hidden.grad)


@like_pytorch
def test_a_retained_gradient_follows_changes_in_place(bk):
    x = bk.variable(4)
    for change in (bk.Tensor.relu_, lambda y: y.mul_(3), lambda y: y[1:3].zero_()):
        hidden = x * 2
        part = hidden[:2]
        hidden.retain_grad()
        part.retain_grad()
        change(hidden)
        (hidden.square().sum() + part.sin().sum()).backward()
        yield from (hidden.grad, part.grad)


@like_pytorch
def test_a_result_given_data_of_another_type(bk):
    x, w = bk.variable(1, 2, 5), bk.variable(3, 2, 2)
    y = bk.F.conv1d(x, w)
    y.data = y.data.float()
    y.sum().backward()
    yield from (x.grad, w.grad)


@like_pytorch
def test_grad_leaves_the_slots_alone(bk):
    x, unused = bk.variable(3), bk.variable(3)
    hidden = x * 3
    roots = [hidden.sin().sum(), hidden * x]
    yield from bk.autograd.grad(roots, [x, hidden, unused], [None, bk.data(3)], allow_unused=True)
    yield x.grad


@like_pytorch
def test_backward_into_chosen_inputs(bk):
    x, other, unused, seed = bk.variable(3), bk.variable(3), bk.variable(3), bk.data(3)
    (x + other).backward(seed, inputs=[x, unused])
    earlier, hidden = x.grad, x * other
    hidden.sin().sum().backward(inputs=[x, hidden])
    yield from (x.grad, earlier, hidden.grad, other.grad, unused.grad, seed)
    (other**3).sum().backward(inputs=other, create_graph=True)
    yield from bk.autograd.grad(other.grad.sum(), other)


@like_pytorch
def test_a_gradient_penalty(bk):
    model, x = critic(bk), bk.variable(4, 2, 6, 6)
    score = model(x)
    (slope,) = bk.autograd.grad(score, x, bk.ones_like(score), create_graph=True)
    loss = score.mean() + 10 * ((slope.flatten(1).norm(2, dim=1) - 1) ** 2).mean()
    loss.backward()
    yield from (loss, *grads(model))


@like_pytorch
def test_a_hessian_vector_product(bk):
    model = critic(bk)
    model[-1] = bk.seeded(bk.nn.Linear(3, 4))
    parameters = list(model.parameters())
    loss = bk.F.cross_entropy(model(bk.data(5, 2, 6, 6)), bk.labels(4, 5))
    flat = bk.nn.utils.parameters_to_vector(bk.autograd.grad(loss, parameters, create_graph=True))
    for _ in range(2):
        yield from bk.autograd.grad((flat * bk.data(flat.numel())).sum(), parameters, retain_graph=True)


@like_pytorch
def test_a_third_derivative(bk):
    x, w = bk.variable(1, 2, 5), bk.variable(2, 2, 2)
    y = bk.F.conv1d(x, w).tanh().softmax(2).square()
    for _ in range(3):
        (y,) = bk.autograd.grad(y.square().sum(), w, create_graph=True)
        yield y


@like_pytorch
def test_an_alternating_gan_step(bk):
    generator, discriminator = bk.seeded(bk.nn.ConvTranspose2d(3, 2, 2, 2)), critic(bk)
    optimizers = [bk.optim.Adam(model.parameters(), 0.01, eps=1e-3) for model in (discriminator, generator)]
    for _ in range(2):
        fake = generator(bk.data(4, 3, 3, 3))
        for optimizer, images, sign in zip(optimizers, (fake.detach(), fake), (1, -1)):
            optimizer.zero_grad()
            bk.F.softplus(sign * discriminator(images)).mean().backward()
            optimizer.step()
    yield from (*generator.state_dict().values(), *discriminator.state_dict().values())


@like_pytorch
def test_a_function_of_the_users(bk):
    class ScaledCube(bk.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.save_for_backward(x)
            context.scale = scale
            return scale * x**3, x.sign()

        @staticmethod
        def backward(context, grad, straight_through):
            return grad * 3 * context.scale * context.saved_tensors[0] ** 2 + straight_through, None

    x = bk.variable(4)
    cube, sign = ScaledCube.apply(x * 2, 0.5)
    (slope,) = bk.autograd.grad((cube + 3 * sign).sum(), x, create_graph=True)
    slope.sum().backward()
    ScaledCube.apply(x, 2)[0].sum().backward()
    yield from (cube, slope, x.grad)


@like_pytorch
def test_gradients_take_their_leafs_type(bk):
    x = bk.data(3).float().requires_grad_()
    (x.double() * 2 + x * bk.data(3).round()).sum().backward()
    yield from (x.grad, x.grad.dtype == bk.float32)


if __name__ == "__main__":
    tap.main()
