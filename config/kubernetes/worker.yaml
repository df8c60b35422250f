apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldthread-worker
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coldthread
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      # SIGTERM lets the jobs in hand finish.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: coldthread
          args: [worker, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          env:
            - { name: COLDTHREAD_CONFIG, value: /etc/coldthread/settings.yaml }
          envFrom:
            - secretRef: { name: coldthread }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics }, timeoutSeconds: 10, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 10, periodSeconds: 30 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/coldthread, readOnly: true }
      volumes:
        - { name: settings, configMap: { name: coldthread } }
