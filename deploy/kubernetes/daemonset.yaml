apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: evrm
  namespace: evrm-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: evrm
  updateStrategy:
    rollingUpdate:
      maxSurge: 0 # never two agents on a node
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: evrm
    spec:
      serviceAccountName: evrm
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 120 # time to restore a full node
      hostPID: true # only to read each pod's traffic counters
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: evrm
          image: evrm
          imagePullPolicy: IfNotPresent
          command: [evrm, run]
          args:
            - --backend=kubernetes
            - --config=/etc/evrm/evrm.toml
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: EVRM_STATE_DIR
              value: /var/lib/evrm/state
          resources:
            requests:
              cpu: 100m # its weight too, when the node is busy
              memory: 128Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
            - name: config
              mountPath: /etc/evrm
              readOnly: true
            - name: state
              mountPath: /var/lib/evrm
      volumes:
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        - name: config
          configMap:
            name: evrm-config
        - name: state # history only: the owners' values are kept in the cluster
          emptyDir: {}
