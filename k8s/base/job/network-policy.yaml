apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-batch
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: shoal-batch}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: shoal-batch}
    - from: # the operator follows the job through Ray's dashboard, with the token
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
