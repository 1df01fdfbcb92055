apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: overbook
labels:
  - pairs:
      app.kubernetes.io/name: overbook
    includeSelectors: true
resources:
  - namespace.yaml
  - daemonset.yaml
# Its name follows its content, so a change restarts the pods, one node at a time.
configMapGenerator:
  - name: overbook
    files:
      - config.toml
