# Qwen3-8B from the folder Qwen3-8B of your claim shoal-models, with no Hugging Face.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/service
components:
  - ../../components/gpu
patches:
  - path: model.yaml
  - target: {kind: RayService}
    patch: |
      # The head needs the folder too, for the tokenizer.
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: shoal-models, readOnly: true}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: shoal-models, readOnly: true}}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /mnt/models, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /mnt/models, readOnly: true}
      - {op: test, path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/1/name, value: HF_TOKEN}
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/1
        value: {name: HF_HUB_OFFLINE, value: "1"}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/1
        value: {name: HF_HUB_OFFLINE, value: "1"}
