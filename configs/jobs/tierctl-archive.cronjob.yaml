# The nightly job on Kubernetes. Set the image, the claim and the secret, then run
#   kubectl create configmap tierctl-policies --from-file=policies/
#   kubectl apply -f tierctl-archive.cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tierctl-archive
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid       # Two at once are safe, but gain nothing.
  jobTemplate:
    spec:
      backoffLimit: 2             # A retry makes only the copies that are still missing.
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: archive
              image: example.com/training:latest    # Any image with tierctl in it.
              command: [sh, -c, exec tierctl archive /policies/*.yaml]
              envFrom:
                - secretRef: {name: tierctl-archive}    # AWS_ACCESS_KEY_ID and the other credentials.
              resources:
                requests: {cpu: "2", memory: 2Gi}
              volumeMounts:
                - {name: policies, mountPath: /policies, readOnly: true}
                - {name: shared, mountPath: /shared}    # The same path as in the training pods.
          volumes:
            - name: policies
              configMap: {name: tierctl-policies}
            - name: shared
              persistentVolumeClaim: {claimName: checkpoints}
