"""Third-party runtimes with their default settings, as used by a program that has only the ONNX file."""

import cv2
import numpy as np
import onnxruntime

from errnet_trt.backends.openvino.runner import import_openvino


def load_in_onnxruntime(path, outputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda image: session.run(outputs, {"image": image})


def load_in_openvino(path, outputs, **settings):
    model = import_openvino().Core().compile_model(path, "CPU", settings)
    return lambda image: list(map(model(image).__getitem__, outputs))


def load_in_opencv(path, outputs):
    net = cv2.dnn.readNetFromONNX(str(path))

    def run_image(image):
        net.setInput(image)
        return [maps.copy() for maps in net.forward(outputs)]

    return run_image


RUNTIME_LOADERS = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino, "opencv": load_in_opencv}


def run_with_default_settings(runtime, path, images, outputs, **settings):
    run_image = RUNTIME_LOADERS[runtime](path, list(outputs), **settings)
    return dict(zip(outputs, map(np.concatenate, zip(*(run_image(image[None]) for image in images)))))
