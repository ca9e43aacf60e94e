# Rendered from the Helm chart by `cargo xtask generate`.
---
apiVersion: v1
kind: Namespace
metadata:
  name: pinwarden
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: pinwarden
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/instance: pinwarden
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/version: 0.2.0
spec:
  # It is there to permit the class, so the number is more than any cluster has nodes.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pinwarden
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: pinwarden
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pinwarden
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: pinwarden
subjects:
  - kind: ServiceAccount
    name: pinwarden
    namespace: "pinwarden"
---
# What `kubectl pinwarden` needs in this namespace. A port-forward is `get` over WebSockets, and from 1.35 `create` too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pinwarden-reader
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pinwarden
  namespace: "pinwarden"
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pinwarden
      app.kubernetes.io/instance: "pinwarden"
  updateStrategy:
    type: RollingUpdate
    # No surge: a node's state directory has one agent at a time.
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: pinwarden
        app.kubernetes.io/name: pinwarden
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: pinwarden
      hostPID: true
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
      containers:
        - name: agent
          image: "localhost/pinwarden:0.2.0"
          imagePullPolicy: IfNotPresent
          args: ["run"]
          env:
            - name: PINWARDEN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PINWARDEN_KUBELET_DIR
              value: "/var/lib/kubelet"
            - name: PINWARDEN_LISTEN
              value: "[::]:9757"
            - name: PINWARDEN_LOG_LEVEL
              value: "info"
            - name: PINWARDEN_MODE
              value: "observe"
            - name: PINWARDEN_QUERY_PORT
              value: "9758"
          ports:
            - name: metrics
              containerPort: 9757
            - name: queries
              containerPort: 9758
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 20m
              memory: 64Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true
          volumeMounts:
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
              # On cgroup v1 each controller is a mount of its own.
              recursiveReadOnly: IfPossible
            - name: kubelet
              mountPath: "/var/lib/kubelet"
              readOnly: true
              # Otherwise this mount would keep other pods' volumes mounted after kubelet has unmounted them.
              mountPropagation: HostToContainer
            - name: log-links
              mountPath: /var/log/containers
              readOnly: true
            - name: state
              mountPath: /var/lib/pinwarden
      volumes:
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # With no type, a wrong path lets the agent start, say which value to set, and raise the blindness alert.
        - name: kubelet
          hostPath: {path: "/var/lib/kubelet"}
        - name: log-links
          hostPath: {path: /var/log/containers}
        - name: state
          hostPath: {path: "/var/lib/pinwarden", type: DirectoryOrCreate}
