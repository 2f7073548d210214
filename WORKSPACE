load("//bazel:environment.bzl", "python_environment")

python_environment(name = "environment")
