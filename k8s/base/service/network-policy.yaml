# Only the API is open. Gloo and NCCL have no authentication, so this is what guards them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: shoal}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: shoal}
    - from: # the operator deploys through Ray's dashboard, with the token
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
