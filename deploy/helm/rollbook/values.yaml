# Built from deploy/Dockerfile, and pushed to where your cluster can pull it.
image: rollbook:0.1.0
imagePullSecrets: []

etcd:
  # As HOST:PORT. Name every member, or a headless Service.
  endpoints: []

# Further variables for every rollbook container, such as ROLLBOOK_KEY_PREFIX or OTEL_EXPORTER_OTLP_ENDPOINT.
# Tokens, passwords and keys go under `secrets`, and are refused here.
env: {}

serve:
  replicas: 2
  # Each variable's value is a key of a Secret that you have made. It reaches the container as a file.
  secrets:
    ROLLBOOK_TOKEN: { name: rollbook, key: token }
    # ROLLBOOK_CONTROL_TOKEN: { name: rollbook, key: control-token }
    # ETCD_AUTH_USERNAME: { name: etcd-operator, key: username }
    # ETCD_AUTH_PASSWORD: { name: etcd-operator, key: password }
    # ETCD_AUTH_CA: { name: etcd-client, key: ca.crt }
    # ETCD_AUTH_CLIENT_CERT: { name: etcd-client, key: tls.crt }
    # ETCD_AUTH_CLIENT_KEY: { name: etcd-client, key: tls.key }
  # A Secret of the type kubernetes.io/tls, for both ports. Without it, tokens cross the network in the clear.
  tlsSecret: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []

engine:
  enabled: false
  replicas: 2
  image: vllm/vllm-openai:v0.36.0
  command: [vllm, serve, Qwen/Qwen3-8B, --host, 0.0.0.0, --port, $(ENGINE_PORT)]
  # The command gets it as $(ENGINE_PORT).
  port: 8000
  # As in a container's spec.
  env: []
  resources:
    limits: {}
    # limits: { nvidia.com/gpu: 1 }
  nodeSelector: {}
  tolerations: []
  sidecar:
    # Further flags of `rollbook register`, such as [--endpoint, prod.qwen.generate, --taint, canary].
    args: []
    # Seconds that a pod which is being deleted gets to finish its requests.
    drainTimeout: 120
    # As for `serve`: the ETCD_AUTH_* variables, and ROLLBOOK_ENGINE_API_KEY.
    secrets: {}
    resources:
      requests: { cpu: 10m, memory: 96Mi }
