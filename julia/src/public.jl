# The names that are written with `Briki.` before them. Julia 1.10 has no such keyword, so it leaves this file out.

public Device, describe_devices, synchronize, stream, memory, reset_peak!, trim!, threads, threads!, version
public mode, mode!, withmode, seed!, random_state
public BFloat16, cast, borrow, mean, var, std, logsumexp, call, call!, call_outputs, describe_ops
public attention, dot_product_attention
public grid_sample, affine_grid, unfold, fold, deform_conv, roi_align, nms, box_iou
public requires_grad, requires_grad!, grad, grad!, retain_grad!, pullback
public Layer, children, State, state, part, save, load, load!, OnnxModel, load_onnx, save_onnx, describe_onnx, quantize
public Optimizer, add_group!, hyperparameter, clipnorm!, clipvalue!, unscale!
public explain, recapture!, ForeignOp, add_kernel!, world, local_device, Replica, nosync
public Problem, objective, objective!, hessian_product!, least_squares, residual, residual!, jacobian_product!, transposed_product!
public accelerate, from_flux, to_flux
