# Kafka and Redis are yours to run, and the Secret is yours to make. See docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollwatch

resources:
  - worker.yaml
  - relay.yaml
  - server.yaml

images:
  - name: rollwatch
    newName: registry.example.com/rollwatch  # where you pushed the image
    newTag: 0.3.0

# The name carries a hash, so a change of settings restarts the pods.
configMapGenerator:
  - name: rollwatch
    files: [rollwatch.toml]
