apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldthread-console
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: coldthread
      app.kubernetes.io/component: console
  template:
    metadata:
      labels: *labels
    spec:
      # SIGTERM lets the requests in hand finish.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: console
          image: coldthread
          args: [serve, --no-workers, --host, 0.0.0.0, --port, "8420"]
          env:
            - { name: COLDTHREAD_CONFIG, value: /etc/coldthread/settings.yaml }
          envFrom:
            - secretRef: { name: coldthread }
          ports:
            - { name: http, containerPort: 8420 }
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 10, failureThreshold: 6 }
          # Not /readyz: live threads are answered even while the store or the queue is down.
          readinessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 10 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/coldthread, readOnly: true }
      volumes:
        - { name: settings, configMap: { name: coldthread } }
---
# Plain HTTP, inside the cluster. For browsers, put an Ingress with TLS before it and set server.url.
apiVersion: v1
kind: Service
metadata:
  name: coldthread-console
spec:
  selector:
    app.kubernetes.io/name: coldthread
    app.kubernetes.io/component: console
  ports:
    - { name: http, port: 8420, targetPort: http }
