# kubectl apply -k config/kubernetes, once the Secret "coldthread" exists. See docs/running.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, console.yaml]
images:
  # No image is published: build the Dockerfile, push it, and name it here.
  - { name: coldthread, newName: registry.example/coldthread, newTag: 0.2.0 }
configMapGenerator:
  # Its name carries a hash, so a change of settings restarts the pods.
  - { name: coldthread, files: [settings.yaml] }
